from localneuron.libraries.nxdi.unbuilt import convert_mllama_weights

convert_mllama_weights()
