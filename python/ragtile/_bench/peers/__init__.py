"""What ragtile is compared with: other libraries, and other ways of calling it."""
