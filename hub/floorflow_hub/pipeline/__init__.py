"""From detections to stored periods and alerts: live, final and batch."""
