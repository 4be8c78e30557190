"""Line crossings, zone visits and queue waits from tracks."""
