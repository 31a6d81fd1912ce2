"""What any part may lean on: errors, safe files, versioned formats, text and the Ranks protocol."""
