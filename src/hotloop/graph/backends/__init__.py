"""What each kind of device adds to lowering."""
