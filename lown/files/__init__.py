"""Reading request and data files, and keeping records that survive a crash."""
