"""Episodes from admission to the log: records, advantages, the ledger and the store. Nothing here imports torch."""
