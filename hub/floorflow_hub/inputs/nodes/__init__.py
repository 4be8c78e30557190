"""The ZeroMQ server that receives frames from nodes."""
