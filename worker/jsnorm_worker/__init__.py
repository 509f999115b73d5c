"""The Celery worker, which claims runs and supervises their execution."""
