"""MPICOLL_TRACE: writing each rank's calls to a file, reading the files, and what they show."""
