"""The one way in and out of the engine, which Python, the command line and the server share."""
