"""Camera pose estimation from people who walk through overlapping views."""
