"""Before and after training on data: importing, collecting, inspecting, judging, exporting."""
