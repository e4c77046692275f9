from localneuron.libraries.nxd_training.checkpoint_converter import CheckpointConverterBase, main

__all__ = ["CheckpointConverterBase", "main"]

if __name__ == "__main__":
    main()
