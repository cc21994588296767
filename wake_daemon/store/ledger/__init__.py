"""The ledger: matched events, digests, routes and the journal of decisions."""
