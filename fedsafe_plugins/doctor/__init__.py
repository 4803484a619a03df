"""What `fedsafe doctor` checks in any toolkit.

An adapter adds its own checks as an entry point in the group `fedsafe.doctors`. That is a function
`check(findings, target)`, which returns the setups that it found in a file or folder, or None if
the target is not its toolkit's. With no target it checks only the toolkit's version.
"""
