"""The farm: job files, the journal that lets a run resume, the manifest, and Ray."""
