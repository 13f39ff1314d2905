"""What the readers in `formats` share: finding files, pairing labels with images, making shapes."""
