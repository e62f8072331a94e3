"""Infrastructure shared by all subpackages: errors, files, validation, worker pools and migrations."""
