"""`sdnet serve`: the A1111 API and the web page. It needs the `server` extra."""
