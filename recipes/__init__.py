"""Methods and learners as short scripts, and the command line that runs them."""

# Each is the file of that name, with an underscore for a hyphen.
METHODS = (
    *("immac", "immac-tarmac", "gin", "curious-gin"),
    *("silent", "commnet", "ic3net", "tarmac", "ndq", "maic", "masia", "tmc", "magic", "dial"),
)
YARDSTICKS = ("random-play", "heuristic")  # methods with nothing to learn
