"""The files under `.sealtune/`. These modules defer heavy imports, so that `status` is fast."""
