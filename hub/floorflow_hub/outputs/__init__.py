"""Reports, exports and feeds to other systems. Feeds have only aggregates, and no valence."""
