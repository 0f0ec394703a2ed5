"""Split a table into partitions and folds. This package depends on neither the ledger nor `Settings`."""
