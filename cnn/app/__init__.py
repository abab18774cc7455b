"""What the commands are made of: configs, presets, jobs and reports."""
