"""What tasks and policies share: key names, settings, errors, devices and compiling."""
