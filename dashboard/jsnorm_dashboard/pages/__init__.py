"""The routes of the pages. They only read: their scripts make every change through the API."""
