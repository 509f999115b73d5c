"""Tables, migrations, queries and the run queue. All SQL is in this package."""
