"""One module for each public function, named as it is."""
