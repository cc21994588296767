"""The graph and the ledger: SQL in graph/ and ledger/, over the database drivers in db/."""
