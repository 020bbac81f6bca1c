"""Questions to the audit: stories, lists and exports."""
