"""The pictures in the user's folders: their marks, an index to search them by, and their trash."""
