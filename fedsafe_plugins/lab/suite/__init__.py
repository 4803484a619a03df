"""The standard suite: many tasks and attacks, scored by one measure."""
