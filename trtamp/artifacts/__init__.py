"""The schema of every file that trtamp stores."""
