"""What every other folder needs: errors, files, other processes, and torch's private names."""
