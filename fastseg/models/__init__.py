"""Models by name, folder or file, with the settings that come with them."""
