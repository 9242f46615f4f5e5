"""The vendors' compilers and simulators, one to a file, and the packages that `install` sets up."""
