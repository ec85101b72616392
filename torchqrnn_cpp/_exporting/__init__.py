"""Our operators in terms of standard ones, for exports that must run without this library."""
