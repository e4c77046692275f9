from localneuron.libraries.nxd.checkpoints.zero_converter import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
