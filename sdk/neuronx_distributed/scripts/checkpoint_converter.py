from localneuron.libraries.nxd.checkpoints.converter import CheckpointConverterBase, main

__all__ = ["CheckpointConverterBase", "main"]

if __name__ == "__main__":
    main()
