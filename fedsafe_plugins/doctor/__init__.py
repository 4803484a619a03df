"""What `fedsafe doctor` checks, and what `fedsafe init` edits."""
