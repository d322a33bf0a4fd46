"""The job around the library: starting MPI, checking the launcher, and ending."""
