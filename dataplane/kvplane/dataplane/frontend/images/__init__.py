"""From the images of a request to its spans. Only `attachments` loads for a model without any."""
