"""Methods and learners as short scripts, and the command line that runs them."""
