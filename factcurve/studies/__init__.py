"""The companion methods, one subpackage each."""
