"""What all our modules are built on: the library, the checks of arguments, and the stack's call."""
