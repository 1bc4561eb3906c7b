"""Reading tables and queries from PostgreSQL and SQLite, through ADBC."""
