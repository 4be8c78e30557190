"""Benchmarks of every command, endpoint and public function, at 1x and 10x a typical workload."""
