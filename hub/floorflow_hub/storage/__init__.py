"""All SQL: floorflow.db, inbox.db and access.db, with backup and retention."""
