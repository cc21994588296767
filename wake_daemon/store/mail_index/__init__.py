"""The SQL of the mail index: the order of the mail log's entries, and their search terms.

It is derived from the graph and can be deleted. On SQLite it is a file of its own, so that
indexing takes the write lock of neither the graph nor the ledger.
"""
