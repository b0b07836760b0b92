"""The process that joins scheduler, runner and tiers."""
