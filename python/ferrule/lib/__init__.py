"""The compiled files. The native module is here so that it finds the plugins beside itself."""
