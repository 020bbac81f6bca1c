"""The simulator, the load generator and the timeline page. Serving imports none of them."""
