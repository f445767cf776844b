"""Which rows get drafts, and how long. Drafts that are copied from earlier text are made here."""
