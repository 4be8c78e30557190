"""The REST API, with one router for each subject. `routing` explains how to add an endpoint."""
