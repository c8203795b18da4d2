"""Set-up, locks and the steps of the image build. Run as `python -m builder.<name>`."""
